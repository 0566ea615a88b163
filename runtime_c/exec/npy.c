#include "npy.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "base/codes.h"

#define MAGIC "\x93NUMPY"
#define MAGIC_SIZE 6
#define MAX_HEADER 4096

#define SIZE_OF(dtype, name, size) size,
static const unsigned sizes[] = {DFLOW_DTYPES(SIZE_OF)};

// Writes NumPy's code for the dtype, such as "f4". The letter is the first of the dtype's name.
static void spell(dflow_dtype dtype, char text[8]) {
  snprintf(text, 8, "%c%u", dfrt_dtype_name(dtype)[0], sizes[dtype] % 100);
}

typedef struct layout {
  dflow_dtype dtype;
  bool is_fortran;
  int32_t rank;
  int64_t shape[DFLOW_MAX_RANK];
} layout;

// What follows a key of the header's dict, or "".
static const char* value_of(const char* header, const char* key) {
  const char* found = strstr(header, key);
  if (found == NULL) return "";
  found += strlen(key);
  return found + strspn(found, "'\": ");
}

static const char* parse_dtype(const char* text, layout* array) {
  for (dflow_dtype dtype = DFLOW_BOOL; *text != 0 && dfrt_dtype_name(dtype) != NULL; dtype++) {
    char name[8];
    spell(dtype, name);
    if (strncmp(text + 1, name, strlen(name)) != 0 || isdigit((unsigned char)text[1 + strlen(name)]))
      continue;
    array->dtype = dtype;
    return *text == '>' && sizes[dtype] > 1 ? "it is big-endian; save it with astype() in the machine's order"
                                            : NULL;
  }
  return "its dtype is not a bool or a number that C++ knows";
}

static const char* parse_shape(const char* text, layout* array) {
  if (*text++ != '(') return "its header has no shape";
  while (*(text += strspn(text, ", L")) != ')') {
    if (array->rank == DFLOW_MAX_RANK) return "it has more than 32 axes";
    if (!isdigit((unsigned char)*text)) return "its shape is damaged";
    char* end;
    array->shape[array->rank++] = strtoll(text, &end, 10);
    text = end;
  }
  return NULL;
}

static const char* read_header(FILE* file, layout* array) {
  unsigned char start[MAGIC_SIZE + 2], length[4] = {0};
  char header[MAX_HEADER + 1] = "";
  if (fread(start, sizeof start, 1, file) != 1 || memcmp(start, MAGIC, MAGIC_SIZE) != 0)
    return "it is not a .npy file";
  if (start[MAGIC_SIZE] < 1 || start[MAGIC_SIZE] > 3) return "its version of .npy is not 1, 2 or 3";
  if (fread(length, start[MAGIC_SIZE] == 1 ? 2 : 4, 1, file) != 1) return "it is cut short";
  const size_t size = length[0] | (size_t)length[1] << 8 | (size_t)length[2] << 16 | (size_t)length[3] << 24;
  if (size > MAX_HEADER) return "its header is longer than 4,096 bytes";
  if (fread(header, 1, size, file) != size) return "it is cut short";
  array->is_fortran = *value_of(header, "fortran_order") == 'T';
  const char* problem = parse_dtype(value_of(header, "descr"), array);
  return problem != NULL ? problem : parse_shape(value_of(header, "shape"), array);
}

// Checked before anything is allocated, so that a damaged shape is not taken for a lack of memory.
static bool is_cut_short(FILE* file, const layout* array) {
  uint64_t size = sizes[array->dtype];
  for (int32_t axis = 0; axis < array->rank; axis++) {
    if (__builtin_mul_overflow(size, (uint64_t)array->shape[axis], &size)) return true;
  }
  struct stat status;
  return fstat(fileno(file), &status) == 0 && S_ISREG(status.st_mode) &&
         size > (uint64_t)(status.st_size - ftello(file));
}

// Reads a file in Fortran order, whose first axis changes fastest, into C order.
static bool read_transposed(FILE* file, const layout* array, char* data, uint64_t size) {
  const uint64_t item = sizes[array->dtype];
  for (uint64_t number = 0; number < size / item; number++) {
    uint64_t rest = number, place = 0;
    for (int32_t axis = 0; axis < array->rank; axis++) {
      place = place * (uint64_t)array->shape[axis] + rest % (uint64_t)array->shape[axis];
      rest /= (uint64_t)array->shape[axis];
    }
    if (fread(data + place * item, item, 1, file) != 1) return false;
  }
  return true;
}

dflow_msg* dfex_npy_read(FILE* file, dfrt_pool* pool, dfex_problem* problem) {
  layout array = {0};
  *problem = (dfex_problem){"io.parse", read_header(file, &array)};
  if (problem->text != NULL) return NULL;
  problem->text = "it is cut short";
  if (is_cut_short(file, &array)) return NULL;
  dflow_msg* msg = dfrt_msg_alloc_tensor(pool, array.dtype, array.rank, array.shape);
  if (msg == NULL) {
    *problem = (dfex_problem){"resource.memory", "there is no memory for it"};
    return NULL;
  }
  const uint64_t size = msg->payload.size;
  char* data = msg->buffer->bytes;
  if (array.is_fortran ? read_transposed(file, &array, data, size) : fread(data, 1, size, file) == size)
    return msg;
  dfrt_msg_release(msg);
  return NULL;
}

bool dfex_npy_write(FILE* file, const dflow_payload* tensor) {
  char header[MAX_HEADER], dtype[8];
  spell(tensor->dtype, dtype);
  int size = sprintf(header, "{'descr': '%c%s', 'fortran_order': False, 'shape': (",
                     sizes[tensor->dtype] > 1 ? '<' : '|', dtype);
  for (int32_t axis = 0; axis < tensor->rank; axis++)
    size += sprintf(header + size, "%" PRId64 ", ", tensor->shape[axis]);
  size += sprintf(header + size, "), }");
  // The data begins on a 64-byte boundary.
  const int before = MAGIC_SIZE + 4, padded = (before + size + 1 + 63) / 64 * 64 - before;
  return fprintf(file, "%s%c%c%c%c%-*s\n", MAGIC, 1, 0, padded % 256, padded / 256, padded - 1, header) > 0 &&
         fwrite(tensor->data, 1, tensor->size, file) == tensor->size;
}

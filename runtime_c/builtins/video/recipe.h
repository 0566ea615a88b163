// What a node is to launch, and its passwords, which are in no attribute that is stored and in no message.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <vector>

#include "gst.h"

namespace dflow::video {

class Recipe {
 public:
  Recipe() = default;

  // `launch` and `location` come as the pieces between their passwords.
  explicit Recipe(const MetaParams& params) : command_(Attribute<std::string>(params, "command")) {
    params.GetAttr("passwords").GetVal(passwords_);
    size_t used = 0;
    const auto fill = [&](const char* name) {
      std::string text;
      const auto pieces = Attribute<std::vector<std::string>>(params, name);
      for (size_t index = 0; index < pieces.size(); ++index) {
        if (index > 0 && used == passwords_.size()) passwords_.push_back(FromEnvironment(params.GetName()));
        text += (index > 0 ? passwords_[used++] : "") + pieces[index];
      }
      return text;
    };
    launch = fill("launch");
    location = fill("location");
  }

  std::string WithoutPasswords(std::string text) const {
    for (const std::string& password : passwords_) {
      Hide(text, password);
      Hide(text, TakeText(g_uri_unescape_string(password.c_str(), nullptr)));
    }
    return text;
  }

  // The runtime takes the last two lines for the report's hint and command.
  Error Failure(dflow_code code, const std::string& what, const std::string& hint) const {
    return Error(
        code, WithoutPasswords(what) + (hint.empty() ? "" : "\nhint: " + hint) + "\nreproduce: " + command_);
  }

  std::string launch;
  // A path or a URL, or empty.
  std::string location;

 private:
  static std::string FromEnvironment(std::string node) {
    const std::string general = "DFLOWC_VIDEO_PASSWORD";
    for (char& letter : node) letter = g_ascii_isalnum(letter) ? g_ascii_toupper(letter) : '_';
    for (const std::string& name : {general + "_" + node, general}) {
      if (const char* password = std::getenv(name.c_str())) return password;
    }
    throw Error(DFLOW_E_OPTION, "a bundle does not keep the password of its URL\nhint: set " + general + "_" +
                                    node + ", or " + general + " for all nodes");
  }

  static void Hide(std::string& text, const std::string& password) {
    for (size_t at = 0; !password.empty() && (at = text.find(password, at)) != std::string::npos; at += 3)
      text.replace(at, password.size(), "***");
  }

  std::string command_;
  std::vector<std::string> passwords_;
};

}  // namespace dflow::video

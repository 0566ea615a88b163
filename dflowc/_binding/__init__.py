"""The cffi binding to the C runtime."""

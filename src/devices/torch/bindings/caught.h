// Each binding returns null, or the text of an exception, which lasts until the thread's next call.

#pragma once

#include <exception>
#include <string>

template <typename Work> const char *caught(Work work) {
  thread_local std::string message;
  try {
    work();
    return nullptr;
  } catch (const std::exception &error) {
    message = error.what();
    return message.c_str();
  }
}

// A stack on which one body after another runs, and can pause.
#pragma once

#include <csetjmp>
#include <memory>

class Fiber {
 public:
  // `body` is run by the first `resume`, and again by each one after it has returned.
  explicit Fiber(void (*body)());
  Fiber(const Fiber&) = delete;

  void resume();
  // From within the body.
  void pause();

 private:
  static void enter();

  void (*body_)();
  std::unique_ptr<char[]> stack_;
  jmp_buf paused_at_;
};

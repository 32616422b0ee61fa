// Only a fiber's start uses ucontext, whose every switch is a system call. _FORTIFY_SOURCE must be
// off, since it forbids a jump to another stack.
#include "fiber.h"

#include <ucontext.h>

namespace {

constexpr size_t kStackBytes = 32 * 1024;

jmp_buf resumer;
Fiber* starting;

}  // namespace

Fiber::Fiber(void (*body)()) : body_(body), stack_(new char[kStackBytes]) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = stack_.get();
  context.uc_stack.ss_size = kStackBytes;
  makecontext(&context, enter, 0);
  starting = this;
  if (!_setjmp(resumer)) setcontext(&context);
}

void Fiber::enter() {
  for (Fiber* const self = starting;; self->body_()) self->pause();
}

void Fiber::resume() {
  if (!_setjmp(resumer)) _longjmp(paused_at_, 1);
}

void Fiber::pause() {
  if (!_setjmp(paused_at_)) _longjmp(resumer, 1);
}

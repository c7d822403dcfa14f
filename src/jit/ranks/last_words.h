#pragma once

#include "jit/ranks/message.h"

// When a rank dies, the launcher ends the others with SIGTERM. They then say where they were.
namespace warmfuse::exec::ranks {

/// Does nothing if the program handles that signal itself.
void speak_last_words();
/// Notes that this rank is waiting in `message`, or has got past it.
void note_position(const Message& message, bool waiting);

}  // namespace warmfuse::exec::ranks

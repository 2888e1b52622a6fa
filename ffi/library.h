// What sets one library apart. The handlers are compiled once and linked into all of them.
#pragma once

#include "plan/card.h"

#define VOLTUR_EXPORT extern "C" __attribute__((visibility("default")))

namespace voltur {

extern const plan::Architecture kLibraryArchitecture;

}  // namespace voltur

#include "library.h"

#include "plan/convention.h"

namespace voltur {

const plan::Architecture kLibraryArchitecture{VOLTUR_ARCHITECTURE};

// The loader asks these before it trusts a library. They must keep their meaning in every release.
VOLTUR_EXPORT const char* voltur_implementation() { return VOLTUR_IMPLEMENTATION; }
VOLTUR_EXPORT const char* voltur_version() { return VOLTUR_VERSION; }
VOLTUR_EXPORT int voltur_calling_convention() { return plan::kCallingConvention; }

}  // namespace voltur

#pragma once

namespace voltur {

// Of the GPU that the calling thread works on. For grids only: tiles follow the planned card.
int multiprocessor_count();

}  // namespace voltur

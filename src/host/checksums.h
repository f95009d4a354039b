// Frozen layers against their checksums. Calls throw Error.
#pragma once
#include "block/sums.h"
#include "host/host.h"
#include "os/progress.h"

namespace lamella::host {

// Gives a layer its checksums, unless it has them, is lazy or is gone.
void hash_layer(Host& host, LayerId id, const Progress& progress);

// Gives a fresh merge the checksums of its sources, so that it does not bless what had gone bad.
void inherit_sums(const Host& host, const block::FrozenLayers& sources, LayerId merged);

// Null until it has them.
std::unique_ptr<block::SumsFile> open_sums(const Host& host, LayerId id);

// The blocks that are here and are not what they were.
std::vector<block::Extent> damaged_blocks(Host& host, LayerId id, const Progress& progress);

}  // namespace lamella::host

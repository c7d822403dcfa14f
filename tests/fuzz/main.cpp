// warmfuse-fuzz READER FOLDER-OR-INPUT [libFuzzer's options]. A folder is the corpus, and gets the reader's seeds.

#include <fmt/format.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>

#include "fuzz/readers.h"
#include "temporary_folder.h"

namespace {

const warmfuse::fuzz::Reader* chosen = nullptr;

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): libFuzzer looks for these names.
extern "C" int LLVMFuzzerInitialize(int* count, char*** arguments) {
  const auto& readers = warmfuse::fuzz::readers();
  char**& words = *arguments;
  const auto found = std::ranges::find(readers, *count > 2 ? words[1] : "", &warmfuse::fuzz::Reader::name);
  if (found == readers.end()) {
    for (const auto& reader : readers) fmt::print("{}\n", reader.name);
    std::exit(*count == 1 ? EXIT_SUCCESS : EXIT_FAILURE);
  }
  chosen = &*found;
  if (const std::filesystem::path corpus = words[2]; is_directory(corpus)) {
    int number = 0;
    for (const std::string& seed : chosen->seeds())
      warmfuse::write_bytes(corpus / fmt::format("seed-{}", number++), seed);
  }
  words[1] = words[0];
  ++words;
  --*count;
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  chosen->read({reinterpret_cast<const char*>(data), size});
  return 0;
}

extern "C" std::size_t LLVMFuzzerMutate(std::uint8_t* data, std::size_t size, std::size_t room);

extern "C" std::size_t LLVMFuzzerCustomMutator(std::uint8_t* data, std::size_t size, std::size_t room, unsigned seed) {
  std::mt19937 random(seed);
  if (chosen->mutate != nullptr && random() % 4 != 0) {
    const auto mutated = chosen->mutate({reinterpret_cast<const char*>(data), size}, random);
    if (mutated && mutated->size() <= room) return mutated->copy(reinterpret_cast<char*>(data), room);
  }
  return LLVMFuzzerMutate(data, size, room);
}
// NOLINTEND(readability-identifier-naming)

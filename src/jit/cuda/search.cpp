#include "jit/cuda/search.h"

#include <dlfcn.h>
#include <link.h>

#include <algorithm>
#include <cstdlib>
#include <optional>
#include <sstream>

#include "jit/cuda/info.h"
#include "support/error.h"

namespace warmfuse::exec::cuda {
namespace {

using Folders = std::vector<std::filesystem::path>;

constexpr int open_flags = RTLD_NOW | RTLD_LOCAL;

PythonFolders& python_folders() {
  static PythonFolders folders;
  return folders;
}

std::string environment_value(const char* name) {
  const char* const value = std::getenv(name);
  return value != nullptr ? value : "";
}

/// In order, so that the choice does not depend on the file system. What cannot be listed has none.
Folders entries_of(const std::filesystem::path& folder) {
  Folders entries;
  std::error_code error;
  for (std::filesystem::directory_iterator at(folder, error), end; !error && at != end; at.increment(error))
    entries.push_back(at->path());
  std::ranges::sort(entries);
  return entries;
}

/// The wheels for CUDA 12 have a folder each, such as nvidia/cublas/lib, and those for 13 share nvidia/cu13/lib.
void add_wheels(Folders& folders, const std::filesystem::path& packages) {
  for (const std::filesystem::path& wheel : entries_of(packages / "nvidia")) folders.push_back(wheel / "lib");
}

/// Each place is a list of folders, and the empty folder stands for the loader's own search.
///
/// Python's environment comes before the system. If PyTorch is imported later it gets whichever library of a name is
/// loaded already, and it needs the one that pip installed with it.
std::vector<Folders> search_places() {
  std::vector<Folders> places(2);
  std::istringstream listed(environment_value("LD_LIBRARY_PATH"));
  for (std::string folder; std::getline(listed, folder, ':');) {
    if (!folder.empty()) places[0].emplace_back(folder);
  }
  for (const std::filesystem::path& packages : python_folders().packages) add_wheels(places[1], packages);
  for (const std::filesystem::path& prefix :
       Folders{python_folders().prefix, environment_value("VIRTUAL_ENV"), environment_value("CONDA_PREFIX")}) {
    if (prefix.empty()) continue;
    Folders& place = places.emplace_back();
    for (const std::filesystem::path& entry : entries_of(prefix / "lib")) {
      if (entry.filename().string().starts_with("python3")) add_wheels(place, entry / "site-packages");
    }
    place.push_back(prefix / "lib");  // Where conda puts them.
  }
  const auto add_toolkit = [&](const std::filesystem::path& root) {
    if (!root.empty()) places.push_back({root / "lib64", root / "lib"});
  };
  add_toolkit(environment_value("CUDA_HOME"));
  add_toolkit(environment_value("CUDA_PATH"));
  places.push_back({""});
  add_toolkit("/usr/local/cuda");
  add_toolkit("/opt/cuda");
  return places;
}

}  // namespace

void search_python_folders(PythonFolders folders) { python_folders() = std::move(folders); }

Library::Library(const std::string& file) : handle_(dlopen(file.c_str(), open_flags)) {
  if (handle_ == nullptr) fail("{}", dlerror());
}

Library Library::search(const Wanted& wanted) {
  std::string refusals;
  const auto note = [&](const std::string& reason) {
    const std::string sentence = fmt::format(" Passed over {}.", reason);
    if (refusals.find(sentence) == std::string::npos) refusals += sentence;
  };
  const auto attempt = [&](const std::filesystem::path& file, int flags) -> std::optional<Library> {
    const Library library(dlopen(file.c_str(), flags));
    if (library.handle_ == nullptr) {
      const char* const reason = dlerror();
      std::error_code ignored;
      if (reason != nullptr && file.has_parent_path() && exists(file, ignored)) note(reason);
      return std::nullopt;
    }
    try {
      wanted.examine(library);
      return library;
    } catch (const Error& error) {
      note(fmt::format("{}: {}", library.path().string(), error.what()));
      dlclose(library.handle_);
      return std::nullopt;
    }
  };

  for (const std::string& name : wanted.names) {
    if (const auto found = attempt(name, open_flags | RTLD_NOLOAD)) return *found;
  }
  for (const Folders& place : search_places()) {
    for (const std::string& name : wanted.names) {
      for (const std::filesystem::path& folder : place) {
        if (const auto found = attempt(folder / name, open_flags)) return *found;
      }
    }
  }
  fail(
      "{} was not found.{} Run `pip install {}` in the active Python environment, or add a folder that has {} to "
      "LD_LIBRARY_PATH",
      wanted.title, refusals, wanted.packages, wanted.names.front());
}

std::filesystem::path Library::path() const {
  const link_map* loaded = nullptr;
  if (dlinfo(handle_, RTLD_DI_LINKMAP, static_cast<void*>(&loaded)) != 0) internal_error("{}", dlerror());
  return loaded->l_name;
}

void* Library::address_of(const char* symbol) const {
  void* const found = dlsym(handle_, symbol);
  if (found == nullptr) fail("{} has no {}", path().filename().string(), symbol);
  return found;
}

}  // namespace warmfuse::exec::cuda

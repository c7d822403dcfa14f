#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

// Where users have NVIDIA's libraries, and how one is opened.
namespace warmfuse::exec::cuda {

/// A shared library that is open.
class Library {
 public:
  /// A bare name is looked for by the dynamic loader. Throws an Error with the loader's reason.
  explicit Library(const std::string& file);

  struct Wanted {
    /// Opens the message if there is none.
    std::string title;
    /// Any of these will do, and the first is best.
    std::vector<std::string> names;
    /// Throws an Error if this one will not do.
    std::function<void(const Library&)> examine;
    /// Arguments with which pip installs one.
    std::string packages;
  };
  /// The first that will do: of those that the process has loaded, and then from each place in turn. The Error says why
  /// each that was seen would not, and how to install one.
  static Library search(const Wanted& wanted);

  std::filesystem::path path() const;

  template <class Function>
  void find(Function& function, const char* symbol) const {
    function = reinterpret_cast<Function>(address_of(symbol));
  }

 private:
  explicit Library(void* handle) : handle_(handle) {}
  void* address_of(const char* symbol) const;

  void* handle_;  ///< Never closed, once it is in use.
};

}  // namespace warmfuse::exec::cuda

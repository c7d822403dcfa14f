#pragma once

#include <fmt/format.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdint>
#include <cstring>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "fields.h"

namespace examples {

using Tokens = std::vector<std::int32_t>;

/// A model's tokenizer. Only the tokenizers package reads all that a tokenizer.json can say, so tokens.py runs that in
/// a process of its own.
class Tokenizer {
 public:
  /// The model has `vocab` tokens.
  Tokenizer(const std::filesystem::path& folder, const std::string& python, std::int64_t vocab)
      : file_(folder / "tokenizer.json"), vocab_(vocab), child_(python, file_) {
    receive("cannot load " + file_.string());
  }

  /// `name` stands for the text in errors.
  Tokens encode_text(std::string_view text, const std::string& name) const { return encode("text", text, name); }
  /// With the tokens that the model expects at a start.
  Tokens encode_prompt(std::string_view text) const { return encode("prompt", text, "the prompt"); }

  /// What these tokens add to the text of all that were decoded before. A character may take several.
  std::string decode(std::span<const std::int32_t> tokens) const {
    send("decode", {reinterpret_cast<const char*>(tokens.data()), tokens.size_bytes()});
    return receive("cannot decode with " + file_.string());
  }

 private:
  /// The script, with its input and output on one socket. It ends when that is closed.
  struct Child {
    Child(std::string python, std::string file) {
      std::array<int, 2> ends{};
      if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) fail("{}", std::strerror(errno));
      socket = ends[0];
      posix_spawn_file_actions_t actions;
      posix_spawn_file_actions_init(&actions);
      for (const int stream : {STDIN_FILENO, STDOUT_FILENO})
        posix_spawn_file_actions_adddup2(&actions, ends[1], stream);
      // In a process group of its own, it does not hear Ctrl-C.
      posix_spawnattr_t attributes;
      posix_spawnattr_init(&attributes);
      posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);
      std::string script = WARMFUSE_SOURCE_DIR "/examples/finetune/tokens.py";
      const std::array<char*, 4> arguments = {python.data(), script.data(), file.data(), nullptr};
      const int error = posix_spawnp(&id, python.c_str(), &actions, &attributes, arguments.data(), environ);
      posix_spawnattr_destroy(&attributes);
      posix_spawn_file_actions_destroy(&actions);
      close(ends[1]);
      if (error == 0) return;
      close(socket);
      fail("cannot run {}: {}; give --python a Python that has the tokenizers package", python, std::strerror(error));
    }
    Child(const Child&) = delete;
    Child& operator=(const Child&) = delete;
    ~Child() {
      close(socket);
      waitpid(id, nullptr, 0);
    }

    int socket = -1;
    pid_t id = 0;
  };

  Tokens encode(std::string_view request, std::string_view text, const std::string& name) const {
    send(request, text);
    const std::string bytes = receive("cannot read " + name);
    Tokens tokens(bytes.size() / sizeof(std::int32_t));
    bytes.copy(reinterpret_cast<char*>(tokens.data()), std::span(tokens).size_bytes());
    for (const std::int32_t token : tokens) {
      if (token >= vocab_) fail("{} gives the token {}, but the model has only {}", file_.string(), token, vocab_);
    }
    return tokens;
  }

  /// If the script has ended, `receive` tells of that.
  void send(std::string_view word, std::string_view body) const {
    const std::string message = fmt::format("{} {}\n{}", word, body.size(), body);
    for (std::string_view rest = message; !rest.empty();) {
      const ssize_t count = ::send(child_.socket, rest.data(), rest.size(), MSG_NOSIGNAL);
      if (count < 0) return;
      rest.remove_prefix(count);
    }
  }

  std::string receive(const std::string& context) const {
    const auto take = [&](std::size_t size) {
      std::string bytes(size, '\0');
      for (std::size_t done = 0; done < size;) {
        const ssize_t count = read(child_.socket, &bytes[done], size - done);
        if (count <= 0) fail("{}: the tokenizer's process has ended", context);
        done += count;
      }
      return bytes;
    };
    std::string line;
    while (!line.ends_with('\n')) line += take(1);
    const bool is_ok = line.starts_with("ok ");
    if (!is_ok && !line.starts_with("error ")) fail("{}: the tokenizer's process said: {}", context, line);
    std::string body = take(std::stoull(line.substr(line.find(' '))));
    if (!is_ok) fail("{}: {}", context, body);
    return body;
  }

  std::filesystem::path file_;
  std::int64_t vocab_;
  Child child_;
};

}  // namespace examples

#ifndef ATTND_BENCH_SERVER_CHILD_H_
#define ATTND_BENCH_SERVER_CHILD_H_

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstdio>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"

namespace attnd {

// A server process, which dies with this object or this process. Start it before any thread.
class Child {
 public:
  explicit Child(std::vector<std::string> command) : program_(command[0]) {
    std::vector<char*> arguments(command.size() + 1);
    std::ranges::transform(command, arguments.begin(), [](std::string& s) { return s.data(); });
    std::array<int, 2> ends{};
    if (pipe2(ends.data(), O_CLOEXEC) != 0) return;
    const pid_t parent = getpid();
    pid_ = fork();
    if (pid_ == 0) {
      prctl(PR_SET_PDEATHSIG, SIGKILL);
      dup2(ends[1], STDOUT_FILENO);
      if (getppid() == parent) execv(arguments[0], arguments.data());
      perror(arguments[0]);
      _exit(1);
    }
    close(ends[1]);
    output_ = ends[0];
  }
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;

  ~Child() {
    if (pid_ > 0 && kill(pid_, SIGKILL) == 0) waitpid(pid_, nullptr, 0);
    close(output_);
  }

  pid_t pid() const { return pid_; }

  absl::StatusOr<std::string> AwaitAddress() const {
    constexpr std::string_view kReady = "listening on ";
    std::string line;
    for (char next = 0; read(output_, &next, 1) == 1;) {
      if (next != '\n') {
        line += next;
      } else if (const std::string whole = std::exchange(line, ""); whole.starts_with(kReady)) {
        return whole.substr(kReady.size());
      }
    }
    return absl::UnavailableError(absl::StrCat(program_, " ended before it was listening"));
  }

 private:
  std::string program_;
  pid_t pid_ = -1;
  int output_ = -1;
};

}  // namespace attnd

#endif  // ATTND_BENCH_SERVER_CHILD_H_

#ifndef ATTND_SERVER_CONTEXTS_FILE_SYSTEM_H_
#define ATTND_SERVER_CONTEXTS_FILE_SYSTEM_H_

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstddef>
#include <cstdio>
#include <span>
#include <string>

namespace attnd::contexts {

// Every system call by which a folder of contexts changes, so that a test can watch or fail it.
// Each returns as that call does. What they make is private to the user.
class FileSystem {
 public:
  virtual ~FileSystem() = default;

  virtual int MakeFolder(const std::string& path) { return mkdir(path.c_str(), S_IRWXU); }
  virtual int Create(const std::string& path) {
    return open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, S_IRUSR | S_IWUSR);
  }
  virtual ssize_t Write(int file, std::span<const std::byte> bytes) {
    return write(file, bytes.data(), bytes.size());
  }
  virtual int Sync(int file) { return fsync(file); }
  virtual int Link(const std::string& from, const std::string& to) {
    return link(from.c_str(), to.c_str());
  }
  virtual int Rename(const std::string& from, const std::string& to) {
    return rename(from.c_str(), to.c_str());
  }
  virtual int Unlink(const std::string& path) { return unlink(path.c_str()); }
};

}  // namespace attnd::contexts

#endif  // ATTND_SERVER_CONTEXTS_FILE_SYSTEM_H_

#ifndef ATTND_TESTS_SUPPORT_TEMPORARY_FOLDER_H_
#define ATTND_TESTS_SUPPORT_TEMPORARY_FOLDER_H_

#include <cstdlib>
#include <filesystem>
#include <string>
#include <vector>

namespace attnd::testing {

class TemporaryFolder {
 public:
  TemporaryFolder() {
    std::string name = std::filesystem::temp_directory_path() / "attnd-test-XXXXXX";
    path_ = std::filesystem::canonical(mkdtemp(name.data()));
  }
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder() { std::filesystem::remove_all(path_); }

  const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_;
};

// None if it is not there.
inline std::vector<std::filesystem::path> FilesIn(const std::filesystem::path& folder) {
  std::error_code missing;
  return {std::filesystem::directory_iterator(folder, missing), {}};
}

}  // namespace attnd::testing

#endif  // ATTND_TESTS_SUPPORT_TEMPORARY_FOLDER_H_

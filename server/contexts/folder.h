#ifndef ATTND_SERVER_CONTEXTS_FOLDER_H_
#define ATTND_SERVER_CONTEXTS_FOLDER_H_

#include <memory>
#include <string>

#include "server/contexts/file_system.h"
#include "server/contexts/object_store.h"

namespace attnd::contexts {

// An object is a file under `root`, which is made at the first put or mark. The file system needs
// hard links and flock.
std::shared_ptr<ObjectStore> OpenFolder(
    const std::string& root, std::shared_ptr<FileSystem> files = std::make_shared<FileSystem>());

}  // namespace attnd::contexts

#endif  // ATTND_SERVER_CONTEXTS_FOLDER_H_

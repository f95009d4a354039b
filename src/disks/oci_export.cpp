#include "disks/oci_export.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>
#include <nlohmann/json.hpp>
#include <numeric>
#include <utility>
#include <vector>

#include "image/architecture.h"
#include "os/encoding.h"
#include "os/error.h"
#include "os/libraries/digest.h"
#include "os/on_exit.h"

namespace lamella::disks {
namespace {

constexpr const char* kOciMark = "oci-layout";
constexpr const char* kOciIndex = "index.json";
constexpr const char* kOciBlobs = "blobs/sha256/";
constexpr const char* kOciTagKey = "org.opencontainers.image.ref.name";
constexpr const char* kOciTag = "latest";
constexpr std::size_t kTarBlockBytes = 512;

struct OciBlob {
  std::string hash;
  std::uint64_t size = 0;

  nlohmann::json descriptor(std::string_view kind) const {
    return {{"mediaType", fmt::format("application/vnd.oci.image.{}", kind)},
            {"digest", "sha256:" + hash},
            {"size", size}};
  }
};

OciBlob write_layer_blob(const OciImage& image, int file) {
  os::Hasher hasher{os::Hasher::Algorithm::sha256};
  std::uint64_t size = 0;
  image.send_layer([&](std::string_view bytes) {
    os::write_all(file, bytes);
    hasher.add(bytes);
    size += bytes.size();
  });
  return {to_hex(hasher.finish()), size};
}

// Returns the paths and contents of all files but the layer. The index, which lists the `others`
// too, comes last.
std::vector<std::pair<std::string, std::string>> oci_documents(const OciImage& image,
                                                               const OciBlob& layer,
                                                               nlohmann::json others) {
  std::vector<std::pair<std::string, std::string>> files;
  const auto add_blob = [&files](const nlohmann::json& document) {
    const std::string text = document.dump();
    OciBlob blob{to_hex(os::sha256(text)), text.size()};
    files.emplace_back(kOciBlobs + blob.hash, text);
    return blob;
  };
  using nlohmann::json;
  json settings = json::parse(image.settings);
  const json architecture =
      settings.value(image::kArchitectureSetting, json(image::host_architecture()));
  settings.erase(image::kArchitectureSetting);
  const OciBlob config = add_blob(
      {{"architecture", architecture},
       {"os", "linux"},
       {"config", settings},
       {"rootfs", {{"type", "layers"}, {"diff_ids", json::array({"sha256:" + layer.hash})}}},
       {"history", json::array({{{"created_by", "lamella export"}}})}});
  const OciBlob manifest = add_blob({{"schemaVersion", 2},
                                     {"mediaType", "application/vnd.oci.image.manifest.v1+json"},
                                     {"config", config.descriptor("config.v1+json")},
                                     {"layers", json::array({layer.descriptor("layer.v1.tar")})}});
  others.push_back(manifest.descriptor("manifest.v1+json"));
  others.back()["annotations"][kOciTagKey] = kOciTag;
  files.emplace_back(kOciMark, R"({"imageLayoutVersion":"1.0.0"})");
  files.emplace_back(kOciIndex, json{{"schemaVersion", 2}, {"manifests", others}}.dump());
  return files;
}

// Returns the entries of the directory's index that are to stay. Refuses what is no layout.
nlohmann::json other_images_in(const os::Path& directory) {
  namespace fs = std::filesystem;
  nlohmann::json others = nlohmann::json::array();
  if (!fs::exists(directory) || (fs::is_directory(directory) && fs::is_empty(directory))) {
    return others;
  }
  // A guest may have made the directory, and its links must not lead us elsewhere.
  const auto is = [&](const char* name, fs::file_type type) {
    return fs::symlink_status(directory / name).type() == type;
  };
  nlohmann::json index;
  if (is(kOciMark, fs::file_type::regular) && is(kOciIndex, fs::file_type::regular) &&
      is("blobs", fs::file_type::directory) && is("blobs/sha256", fs::file_type::directory)) {
    index = nlohmann::json::parse(os::read_file(directory / kOciIndex), nullptr, false);
  }
  if (!index.is_object()) {
    fail(ErrorCode::exists,
         "{} exists, and is not an OCI layout; name a new directory, or a file that ends in .tar",
         directory.native());
  }
  const nlohmann::json::json_pointer tag{std::string{"/annotations/"} + kOciTagKey};
  for (const nlohmann::json& entry : index["manifests"]) {
    if (!entry.contains(tag) || entry[tag] != kOciTag) others.push_back(entry);
  }
  return others;
}

// libarchive needs a member's name and size before its bytes, and the layer's are known only after.
std::string tar_header(const std::string& path, std::uint64_t size) {
  constexpr std::size_t kSizeAt = 124;
  constexpr std::size_t kChecksumAt = 148;
  std::string header(kTarBlockBytes, '\0');
  const auto put = [&](std::size_t at, std::string_view text) {
    text.copy(&header[at], text.size());
  };
  const bool is_directory = path.ends_with('/');
  put(0, path);
  put(100, is_directory ? "0000755" : "0000644");
  for (const std::size_t owner_or_time : {108, 116, 136}) put(owner_or_time, "0000000");
  if (size < std::uint64_t{1} << 33U) {
    put(kSizeAt, fmt::format("{:011o}", size));
  } else {
    header[kSizeAt] = '\x80';  // The size follows in base 256.
    for (std::size_t at = kSizeAt + 11; size != 0; size >>= 8U)
      header[at--] = static_cast<char>(size);
  }
  put(kChecksumAt, "        ");
  put(156, is_directory ? "5" : "0");
  put(257, "ustar");
  put(263, "00");
  const auto add = [](unsigned sum, char byte) { return sum + static_cast<unsigned char>(byte); };
  put(kChecksumAt,
      fmt::format("{:06o}{}", std::accumulate(header.begin(), header.end(), 0U, add), '\0'));
  return header;
}

std::string tar_padding(std::uint64_t size) {
  std::string zeros((kTarBlockBytes - size % kTarBlockBytes) % kTarBlockBytes, '\0');
  return zeros;
}

}  // namespace

std::uint64_t write_oci_layout(const OciImage& image, const os::Path& directory) {
  nlohmann::json others = other_images_in(directory);
  const bool is_new = ::mkdir(directory.c_str(), 0700) == 0;
  if (!is_new && errno != EEXIST) fail_errno("cannot create {}", directory.native());
  const bool was_empty = std::filesystem::is_empty(directory);
  OnExit undo{[&] {
    std::error_code ignored;
    if (was_empty) std::filesystem::remove_all(is_new ? directory : directory / "blobs", ignored);
  }};
  os::make_directories(directory / kOciBlobs);
  // The top directory's mode decides who may read the image.
  for (const char* name : {"blobs", kOciBlobs}) ::chmod((directory / name).c_str(), 0755);
  const auto commit = [](os::PendingFile& file) {
    ::fchmod(file.fd(), 0644);
    file.commit();
  };
  os::PendingFile layer_file{directory / kOciBlobs / "layer"};
  const OciBlob layer = write_layer_blob(image, layer_file.fd());
  layer_file.set_name(layer.hash);
  commit(layer_file);
  std::uint64_t bytes = layer.size;
  for (const auto& [path, text] : oci_documents(image, layer, std::move(others))) {
    os::PendingFile file{directory / path};
    os::write_all(file.fd(), text);
    commit(file);
    bytes += text.size();
  }
  undo.dismiss();
  return bytes;
}

std::uint64_t write_oci_archive(const OciImage& image, int file) {
  // Without these, skopeo 1.18 makes the directories in root's name, which fails for other users.
  const std::string directories = tar_header("blobs/", 0) + tar_header(kOciBlobs, 0);
  os::write_all(file, directories + tar_header({}, 0));
  const OciBlob layer = write_layer_blob(image, file);
  std::string rest = tar_padding(layer.size);
  for (const auto& [path, text] : oci_documents(image, layer, nlohmann::json::array())) {
    rest += tar_header(path, text.size()) + text + tar_padding(text.size());
  }
  rest.append(2 * kTarBlockBytes, '\0');
  os::write_all(file, rest);
  if (::lseek(file, std::ssize(directories), SEEK_SET) < 0) fail_errno("cannot write the archive");
  os::write_all(file, tar_header(kOciBlobs + layer.hash, layer.size));
  return directories.size() + kTarBlockBytes + layer.size + rest.size();
}

}  // namespace lamella::disks

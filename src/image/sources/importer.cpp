#include "image/sources/importer.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <atomic>

#include "image/sources/archive_survey.h"
#include "image/sources/decompress.h"
#include "image/sources/digest.h"
#include "image/sources/foreign_disk.h"
#include "image/sources/image_files.h"
#include "image/sources/image_source.h"
#include "image/sources/limits.h"
#include "image/sources/registry.h"
#include "image/sources/root_builder.h"
#include "image/sources/spooler.h"
#include "os/printable.h"

namespace lamella::image {
namespace {

// Enough to see several members of an archive.
constexpr std::size_t kHeadBytes = 256 * 1024;

bool is_wrapped_in(const Signature* signature, Wrapping wrapping) {
  return signature != nullptr && signature->wrapping == wrapping;
}

// Returns the member that is the archive's disk, or nothing if the archive is a root file system.
std::optional<std::uint64_t> disk_in(const ArchiveSurvey& survey, bool wants_disk) {
  if (!wants_disk && survey.is_root) return std::nullopt;
  if (!wants_disk && survey.has_image_files) {
    fail(
        ErrorCode::invalid,
        "it seems to hold a container image that is incomplete or not in a tar; unpack it, or pass "
        "--format tar to import its files as a root");
  }
  if (survey.disks.empty()) {
    if (!survey.inner_archive.empty()) {
      fail(ErrorCode::invalid,
           "it holds little but another archive, {}; unpack it and import that, or pass --format "
           "tar to import its files as a root",
           printable(survey.inner_archive));
    }
    if (!wants_disk) return std::nullopt;
    fail(ErrorCode::invalid, "it is an archive without a disk image; choose another --format");
  }
  const ArchiveSurvey::Disk& disk = survey.disks[0];
  if (survey.disks.size() > 1) {
    fail(ErrorCode::invalid,
         "it holds several disks, such as {} and {}; unpack it and import each, or pass --format "
         "tar to import its files as a root",
         printable(disk.path), printable(survey.disks[1].path));
  }
  if (!wants_disk && (!disk.is_certain || survey.has_other_content)) {
    fail(ErrorCode::invalid,
         "it may be a root file system, or the wrapping of the disk image {}; choose with --format "
         "tar or --format disk",
         printable(disk.path));
  }
  return disk.index;
}

class Importer {
 public:
  Importer(const ImportJob& job, Target& target, const Progress& progress)
      : job_(job),
        target_(target),
        progress_(progress),
        platform_(parse_platform(job.source.platform)) {}

  std::string from_registry(Reference reference) {
    Registry registry(std::move(reference), job_.source.plain_http);
    return unpack(find_image(registry, registry.top_manifest(), platform_));
  }

  std::string from_directory() {
    ImageFiles files(os::Path{job_.source.location});
    return unpack(find_in_files(files, job_.format, job_.source.tag, platform_).value());
  }

  std::string from_file() {
    const bool is_piped = job_.source.location == kStandardInput;
    os::Fd input = is_piped ? os::duplicate(STDIN_FILENO)
                            : os::open_file(job_.source.location, O_RDONLY | O_NONBLOCK);
    struct stat info{};
    const bool is_file = ::fstat(input.get(), &info) == 0 &&
                         (S_ISREG(info.st_mode) || S_ISBLK(info.st_mode)) &&
                         ::lseek(input.get(), 0, SEEK_CUR) == 0;
    if (is_file && wants_disk()) {
      const Signature* signature = signature_of_file(input.get());
      if (signature == nullptr || signature->wrapping == Wrapping::disk) {
        return from_disk(std::move(input), is_piped ? "" : job_.source.location);
      }
    }
    input_bytes_ = total_ = is_file ? static_cast<std::uint64_t>(info.st_size) : 0;
    layers_are_input_ = false;
    FileStream stored(os::duplicate(input.get()));
    CountedStream counted(stored, [this](auto bytes) {
      advance(bytes);
      input_bytes_ = std::max(done_, total_);
    });
    // A web server may compress a download that is compressed already.
    DecompressedStream once(counted);
    DecompressedStream twice(static_cast<Stream&>(once));
    PeekedStream content(twice, kHeadBytes);
    return from_content(content, is_file && !once.was_compressed() ? std::move(input) : os::Fd{});
  }

 private:
  void advance(std::uint64_t bytes) {
    done_ += bytes;
    progress_(total_ == 0 ? done_ : std::min(done_, total_), total_);
  }

  bool wants_disk() const { return job_.format == Format::disk || is_foreign_disk(job_.format); }

  void refuse_image_options(std::string_view kind) const {
    if (job_.source.platform.empty() && job_.source.tag.empty()) return;
    fail(ErrorCode::invalid, "it is {}, not a container image; leave out --platform and --tag",
         kind);
  }

  // libarchive looks for an archive only in a part of a program, and any program may hold the
  // magic.
  static void require_extractable(int file, const Signature& signature) try {
    TarReader{file}.next();
  } catch (const Error&) {
    fail(ErrorCode::unsupported,
         "it looks like {}, which libarchive cannot read; unpack it first, or pass --format raw to "
         "copy it as it is",
         signature.kind);
  }

  // `file` has the same content, or is empty if that is compressed or piped.
  std::string from_content(PeekedStream& content, os::Fd file) {
    const std::string_view head = content.head();
    if (head.empty()) fail(ErrorCode::invalid, "it is empty; check what made it");
    const Signature* signature = file ? signature_of_file(file.get()) : signature_of(head);
    const bool is_tar = is_wrapped_in(signature, Wrapping::tar);
    const bool is_other_archive = is_wrapped_in(signature, Wrapping::other_archive);
    const bool is_iso = is_other_archive && signature->magic == kIsoMagic;
    const bool is_guess = job_.format == Format::archive;
    const bool is_disk = !is_tar && (!is_other_archive || is_iso) && (is_guess || wants_disk());
    if (is_guess && is_iso) {
      fail(ErrorCode::invalid,
           "an ISO image is both a disk and an archive; choose with --format disk or --format tar");
    }
    if (is_guess && is_wrapped_in(signature, Wrapping::text)) {
      fail(ErrorCode::unsupported,
           "it is {}, not an image; check the source, or pass --format raw to copy it as it is",
           signature->kind);
    }
    if (file && is_other_archive && is_program(head)) require_extractable(file.get(), *signature);
    if (is_guess && is_disk && !looks_like_disk(head)) {
      fail(ErrorCode::unsupported,
           "it holds no tar archive, and no disk image that Lamella knows; pass --format disk to "
           "import it as a disk once it is decompressed, or --format raw to copy a file as it is");
    }
    if (job_.format == Format::tar ? !is_other_archive
                                   : is_guess && is_tar && starts_like_root(head)) {
      ReadAhead ahead(content);
      return from_root(ahead);
    }
    // All else needs a second pass. An image's manifest, for one, tends to come after its layers.
    if (!file) file = spooler_.file_of(content);
    return is_disk ? from_disk(std::move(file)) : from_archive(std::move(file), !is_other_archive);
  }

  std::string from_archive(os::Fd archive, bool is_tar) {
    if (job_.format == Format::tar) return from_root(archive.get());
    if (is_tar && !wants_disk()) {
      ImageFiles files(os::duplicate(archive.get()), input_size_);
      const auto image = find_in_files(files, job_.format, job_.source.tag, platform_);
      if (image) return unpack(*image);
    } else if (job_.format != Format::archive && !wants_disk()) {
      fail(ErrorCode::unsupported, "a container image must be in a tar; unpack it first");
    }
    TarReader surveyed(archive.get());
    const auto index = disk_in(survey_archive(surveyed, wants_disk()), wants_disk());
    if (!index) return from_root(archive.get());
    os::Fd disk = unpacked_member(archive.get(), *index);
    archive = {};  // If it was spooled, that frees its space.
    return from_disk(std::move(disk));
  }

  os::Fd unpacked_member(int archive, std::uint64_t index) const {
    TarReader reader(archive);
    for (; index > 0; --index) reader.next();
    const std::uint64_t size = reader.next().value().size;
    check_disk_size(size, std::nullopt);
    os::Fd member = spooler_.file_of(reader, size);
    if (!is_wrapped_in(signature_of_file(member.get()), Wrapping::compression)) return member;
    FileStream stored(std::move(member));
    DecompressedStream content(stored);
    return spooler_.file_of(content);
  }

  // The path is empty unless the file is the source itself.
  std::string from_disk(os::Fd file, const std::string& path = "") {
    refuse_image_options("a disk image");
    Format format = job_.format;
    if (const Signature* signature = signature_of_file(file.get());
        !is_foreign_disk(format) && signature != nullptr) {
      format = signature->format;
    }
    if (is_foreign_disk(format)) {
      os::Fd raw = spooler_.empty_file();
      convert_to_raw({file.get(), format, job_.source.allow_backing, path}, job_.size, raw.get(),
                     job_.check_space);
      file = std::move(raw);
    }
    check_disk_size(static_cast<std::uint64_t>(::lseek(file.get(), 0, SEEK_END)), job_.size);
    import_source(fmt::format("/proc/self/fd/{}", file.get()),
                  {.size = job_.size, .surely_raw = true}, target_, progress_);
    return "";
  }

  // Takes a stream or a file.
  template <typename Archive>
  std::string from_root(Archive&& archive) {
    refuse_image_options("a root file system");
    RootBuilder builder(target_, job_.size, input_size_);
    builder.add_root(archive);
    builder.finish();
    return "";
  }

  std::string unpack(const Image& image) {
    done_ = total_ = 0;
    for (const ImageLayer& layer : image.layers) {
      check_unpacked_bytes(layer.size);
      check_unpacked_bytes(total_ += layer.size);
    }
    RootBuilder builder(target_, job_.size, input_size_);
    for (std::size_t i = 0; i < image.layers.size(); ++i) {
      try {
        add_layer(builder, image.layers[i], image.config.diff_ids[i]);
      } catch (const Error& error) {
        throw error.within(fmt::format("layer {} of {}", i + 1, image.layers.size()));
      }
    }
    builder.finish();
    return image.config.settings;
  }

  void add_layer(RootBuilder& builder, const ImageLayer& layer, const std::string& diff_id) {
    const auto stored = layer.open();
    CountedStream counted(*stored, [this](auto bytes) {
      advance(bytes);
      if (layers_are_input_) input_bytes_ += bytes;
    });
    std::optional<VerifiedStream> verified;
    if (!layer.digest.empty()) verified.emplace(counted, layer.digest, layer.size);
    Stream& blob = verified ? static_cast<Stream&>(*verified) : counted;
    try {
      DecompressedStream decompressed(blob);
      ReadAhead tar(decompressed);
      if (layer.digest == diff_id) return builder.add_layer(tar);
      VerifiedStream verified_tar(tar, diff_id, std::nullopt);
      builder.add_layer(verified_tar);
    } catch (const Error& error) {
      // A wrong digest says more than whatever the damage led to.
      if (verified && error.code() == ErrorCode::damaged) drain(blob);
      throw;
    }
  }

  const ImportJob& job_;
  Target& target_;
  const Progress& progress_;
  Platform platform_;
  std::uint64_t done_ = 0;
  std::uint64_t total_ = 0;
  Spooler spooler_{job_.scratch, job_.check_space};
  // The layers in an archive have been counted with that.
  bool layers_are_input_ = true;
  std::atomic<std::uint64_t> input_bytes_ = 0;
  InputSize input_size_ = [this] { return input_bytes_.load(); };
};

}  // namespace

std::string run_import(const ImportJob& job, Target& target, const Progress& progress) {
  const std::string& location = job.source.location;
  std::optional<Reference> reference;
  if (job.format == Format::registry)
    reference = parse_reference(location.substr(kRegistryScheme.size()));
  Importer importer(job, target, progress);
  try {
    if (reference) return importer.from_registry(*reference);
    const bool is_directory = location != kStandardInput && std::filesystem::is_directory(location);
    return is_directory ? importer.from_directory() : importer.from_file();
  } catch (const std::filesystem::filesystem_error& error) {
    throw system_failure(error.code().value(), "cannot import {}", printable(location));
  } catch (const Error& error) {
    const std::string what = location == kStandardInput ? "standard input" : printable(location);
    throw error.within("cannot import " + what);
  }
}

}  // namespace lamella::image

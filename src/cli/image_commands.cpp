// import, export and tag.
#include <nlohmann/json.hpp>

#include "cli/command_line.h"
#include "cli/output.h"

namespace lamella::cli {
namespace {

std::string file_path(const std::string& typed) {
  if (typed == "-") fail(ErrorCode::invalid, "a pipe cannot be used here; name a file");
  return os::resolved(typed);
}

void add_import(CommandLine& line) {
  Command& command = line.add("import", "Make an image from a raw disk image or a directory");
  const auto& source = command.argument("SOURCE", "A raw image, a block device or a directory");
  const auto& name = command.argument("NAME", "The image's name");
  const auto& size = command.option("--size", "S", "The size of the image, such as 10G");
  const auto& root_owner =
      command.flag("--root-owner", "Store your own files in a directory as root's");
  command.on_run([&](Session& session) {
    const Json image = session.api.post("/v1/import",
                                        {{"source", file_path(source)},
                                         {"name", name},
                                         {"size_bytes", size_field(size)},
                                         {"root_owner", root_owner}},
                                        ProgressLine{"importing"}.callback());
    return session.report(
        image, fmt::format("imported {}: {}, with {} of data", name, size_text(image["size_bytes"]),
                           size_text(image["changed_bytes"])));
  });
}

void add_export(CommandLine& line) {
  Command& command = line.add("export", "Write a sparse raw image");
  const auto& ref = command.argument("REF", "What to export");
  const auto& file = command.argument("FILE", "The file to write or replace");
  const auto& format = command.option("--format", "raw", "The kind of file");
  command.on_run([&](Session& session) {
    if (format.value_or("raw") != "raw") {
      fail(ErrorCode::invalid,
           "'{}' is not an export format; export raw, then use qemu-img convert", *format);
    }
    const Json exported = session.api.post("/v1/export", {{"ref", ref}, {"path", file_path(file)}},
                                           ProgressLine{"exporting"}.callback());
    return session.report(exported, fmt::format("exported {} to {}: {}, with {} of data", ref,
                                                printable(file), size_text(exported["size_bytes"]),
                                                size_text(exported["data_bytes"])));
  });
}

void add_tag(CommandLine& line) {
  Command& command = line.add("tag", "Name a state as an image");
  const auto& ref = command.argument("REF", "What to name");
  const auto& name = command.argument("NAME", "The image's name");
  const auto& replace = command.flag("--replace", "Move the name if an image has it");
  command.on_run([&](Session& session) {
    return session.report(
        session.api.post("/v1/tag", {{"ref", ref}, {"name", name}, {"replace", replace}}),
        fmt::format("tagged {} as {}", ref, name));
  });
}

}  // namespace

void add_image_commands(CommandLine& line) {
  add_import(line);
  add_export(line);
  add_tag(line);
}

}  // namespace lamella::cli

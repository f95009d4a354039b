#include "api/routes.h"

#include <nlohmann/json.hpp>

#include "api/drives.h"
#include "api/fields.h"
#include "api/file_routes.h"
#include "api/guest_routes.h"
#include "api/json_values.h"
#include "api/library_routes.h"
#include "api/mount_routes.h"
#include "api/space_routes.h"
#include "api/store_routes.h"
#include "catalog/names.h"
#include "host/attachments.h"
#include "host/disks.h"
#include "host/naming.h"
#include "host/queries.h"
#include "host/snapshots.h"
#include "host/transfer.h"

namespace lamella::api {
namespace {

Json summary_json(const host::Summary& summary) {
  return {{"name", text_or_null(summary.name)},    {"kind", kind_text(summary.kind)},
          {"size_bytes", summary.size_bytes},      {"changed_bytes", summary.changed_bytes},
          {"created", time_text(summary.created)}, {"tenant", text_or_null(summary.policy.tenant)},
          {"local", summary.policy.local},         {"published", or_null(summary.published)},
          {"checkpoint", summary.is_checkpoint},   {"attached", summary.attached}};
}

Json sized_json(const std::string& name, const host::Sized& sized) {
  constexpr std::array kGrowths{"untouched", "attached", "absent", "fits", "grown"};
  return {{"name", name},
          {"size_bytes", sized.size_bytes},
          {"file_system", kGrowths.at(static_cast<std::size_t>(sized.growth))}};
}

Json serving_json(const host::AttachmentStatus& status) {
  Json json = attachment_json(status.attachment);
  json["worker_pid"] = or_null(status.worker_pid);
  json["clients"] = status.clients;
  json["error"] = text_or_null(status.error);
  return json;
}

Json get_status(const Call& call) {
  const host::Status status = host::status(call.host);
  return {{"pid", ::getpid()},
          {"version", LAMELLA_VERSION},
          {"root", call.host.root.path().native()},
          {"images", status.images},
          {"disks", status.disks},
          {"snapshots", status.snapshots},
          {"free_bytes", status.free_bytes},
          {"guests", guests_json(call.host)},
          {"unpublished_bytes", status.unpublished_bytes},
          {"store", store_status_json(call.host)},
          {"attachments", array_of(status.attachments, serving_json)}};
}

Json get_refs(const Call& call) { return array_of(host::list(call.host), summary_json); }

Json get_ref(const Call& call, const std::string& ref) {
  const host::Details details = host::inspect(call.host, ref);
  Json json = summary_json(details.summary);
  json["parent"] = or_null(details.parent);
  json["depth"] = details.depth;
  json["config"] = Json::parse(details.config.value_or("null"));
  json["worker_pid"] =
      details.attachments.empty() ? Json() : or_null(details.attachments[0].worker_pid);
  json["guest"] = guest_json(call.host, ref);
  json["memory"] = memory_json(call.host, ref);
  json["attachments"] = array_of(details.attachments, serving_json);
  return json;
}

Json get_log(const Call& call, const std::string& ref) {
  return array_of(host::history(call.host, ref), [](const host::Ancestor& ancestor) {
    Json json = summary_json(ancestor.summary);
    json["names"] = ancestor.names;
    return json;
  });
}

std::string tenant_in(const Fields& fields) {
  const auto tenant = fields.maybe_text("tenant");
  if (tenant) catalog::check_name(*tenant);
  return tenant.value_or("");
}

Json post_import(const Call& call) {
  const Fields fields{call.body,
                      {"source", "name", "size_bytes", "root_owner", "format", "platform", "tag",
                       "plain_http", "allow_backing", "environment", "tenant"}};
  host::ImportRequest request{
      .source = {fields.text("source"), fields.maybe_text("format").value_or(""),
                 fields.maybe_text("platform").value_or(""), fields.maybe_text("tag").value_or(""),
                 fields.flag("plain_http"), fields.flag("allow_backing")},
      .options = {fields.maybe_number("size_bytes"), fields.flag("root_owner")},
      .tenant = tenant_in(fields)};
  if (call.body.contains("environment")) request.environment = fields.texts("environment");
  if (request.source.location == image::kStandardInput) {
    if (call.descriptor < 0) {
      fail(ErrorCode::invalid, "the source '-' has no descriptor; send one with the request");
    }
    request.input = call.descriptor;
  } else if (!request.source.location.starts_with(image::kRegistryScheme)) {
    request.source.location = fields.path("source");
  }
  const auto image = host::import_image(call.host, request, fields.text("name"), call.progress);
  return {{"name", fields.text("name")},
          {"size_bytes", image.size_bytes},
          {"changed_bytes", image.changed_bytes}};
}

Json post_export(const Call& call) {
  const bool is_raw = !call.body.contains("format") || call.body["format"] == "raw";
  if (!is_raw || call.body.contains("base")) return export_converted(call);
  const Fields fields{call.body, {"ref", "path", "format"}};
  const auto exported =
      host::export_raw(call.host, fields.text("ref"), fields.path("path"), call.progress);
  return {{"name", fields.text("ref")},
          {"path", fields.text("path")},
          {"size_bytes", exported.size_bytes},
          {"data_bytes", exported.data_bytes}};
}

Json post_create(const Call& call) {
  const Fields fields{call.body,
                      {"names", "from", "size_bytes", "capacity_only", "tenant", "local"}};
  const auto names = fields.texts("names");
  const auto sized = host::create_disks(
      call.host, names, fields.maybe_text("from"), fields.maybe_number("size_bytes"),
      {fields.flag("capacity_only"), call.progress}, {tenant_in(fields), fields.flag("local")});
  return array_of(names, [&](const std::string& name) {
    return noting_memory(call.host, fields.maybe_text("from").value_or(""),
                         sized_json(name, sized));
  });
}

Json post_resize(const Call& call) {
  const Fields fields{call.body, {"name", "size_bytes", "capacity_only"}};
  const auto sized = host::resize_disk(call.host, fields.text("name"), fields.number("size_bytes"),
                                       {fields.flag("capacity_only"), call.progress});
  return sized_json(fields.text("name"), sized);
}

Json post_snapshot(const Call& call) {
  const Fields fields{call.body, {"names"}};
  return array_of(
      host::take_snapshots(call.host, fields.texts("names")), [](const host::TakenSnapshot& taken) {
        return Json{{"name", taken.name},
                    {"pause_us", std::chrono::ceil<std::chrono::microseconds>(taken.pause).count()},
                    {"changed_bytes", taken.snapshot.changed_bytes}};
      });
}

Json post_rollback(const Call& call) {
  const Fields fields{call.body, {"name", "discard"}};
  const auto saved = host::roll_back(call.host, fields.text("name"), fields.flag("discard"));
  return noting_memory(call.host, fields.text("name"),
                       {{"name", fields.text("name")}, {"saved", or_null(saved)}});
}

Json post_tag(const Call& call) {
  const Fields fields{call.body, {"ref", "name", "replace"}};
  host::tag(call.host, fields.text("ref"), fields.text("name"), fields.flag("replace"));
  return {{"name", fields.text("name")}};
}

Json post_remove(const Call& call) {
  const Fields fields{call.body, {"names", "force"}};
  host::remove_names(call.host, fields.texts("names"), fields.flag("force"));
  return {{"removed", fields.texts("names")}};
}

Json post_attach(const Call& call) {
  const Fields fields{call.body,
                      {"ref", "transport", "path", "unsafe_cache", "throwaway", "leased", "owner",
                       "mode", "relative_to", "record_boot"}};
  const os::Path path =
      os::resolved(fields.path("path").parent_path()) / fields.path("path").filename();
  const os::Path for_vmm =
      fields.maybe_text("relative_to") ? path_within(fields.path("relative_to"), path) : path;
  const auto attachment = host::attach(
      call.host,
      {.ref = fields.text("ref"),
       .transport = worker::transport_named(fields.text("transport")),
       .socket = path,
       .unsafe_cache = fields.flag("unsafe_cache"),
       .throwaway = fields.flag("throwaway"),
       .lease_holder = fields.flag("leased") ? std::optional{call.caller} : std::nullopt,
       .ownership = os::parse_ownership(fields.maybe_text("owner"), fields.maybe_text("mode")),
       .record_boot = fields.flag("record_boot")});
  Json json = serving_json(host::status_of(call.host, attachment));
  json["drives"] = drives_json(attachment, for_vmm);
  return json;
}

Json post_detach(const Call& call) {
  const Fields fields{call.body, {"name", "path", "force"}};
  const auto name = fields.maybe_text("name");
  const os::Path path = name && !fields.maybe_text("path") ? "" : fields.path("path");
  const auto ended = host::detach(call.host, name.value_or(""), path, fields.flag("force"));
  return {{"detached", array_of(ended, attachment_json)}};
}

Json post_shutdown(const Call& call) {
  const Fields fields{call.body, {"force"}};
  if (fields.flag("force")) host::detach_everything(call.host);
  call.end_daemon();
  return {{"pid", ::getpid()}, {"still_attached", call.host.workers.states().size()}};
}

constexpr std::array kRoutes{
    Route{"GET", "/v1/status", get_status},       Route{"GET", "/v1/refs", get_refs},
    Route{"POST", "/v1/import", post_import},     Route{"POST", "/v1/export", post_export},
    Route{"POST", "/v1/create", post_create},     Route{"POST", "/v1/resize", post_resize},
    Route{"POST", "/v1/snapshot", post_snapshot}, Route{"POST", "/v1/rollback", post_rollback},
    Route{"POST", "/v1/tag", post_tag},           Route{"POST", "/v1/remove", post_remove},
    Route{"POST", "/v1/attach", post_attach},     Route{"POST", "/v1/detach", post_detach},
    Route{"POST", "/v1/mount", post_mount},       Route{"POST", "/v1/umount", post_umount},
    Route{"POST", "/v1/diff", post_diff},         Route{"POST", "/v1/cat", post_cat},
    Route{"POST", "/v1/copy-out", post_copy_out}, Route{"POST", "/v1/copy-in", post_copy_in},
    Route{"POST", "/v1/shutdown", post_shutdown},
};

// '@' is the one character of a ref that a client may have escaped.
std::string unescaped(std::string_view spelled) {
  const auto at = spelled.find("%40");
  if (at == std::string_view::npos) return std::string{spelled};
  return fmt::format("{}@{}", spelled.substr(0, at), spelled.substr(at + 3));
}

}  // namespace

Json route(const std::string& method, const std::string& target, const Call& call) {
  for (const auto group : {std::span<const Route>{kRoutes}, guest_routes(), space_routes(),
                           library_routes(), store_routes()}) {
    for (const Route& known : group) {
      if (known.method == method && known.target == target) return known.handle(call);
    }
  }
  constexpr std::string_view kRefs = "/v1/refs/";
  if (method == "GET" && target.starts_with(kRefs)) {
    const auto rest = std::string_view{target}.substr(kRefs.size());
    const auto ref = rest.substr(0, rest.find('/'));
    if (ref == rest) return get_ref(call, unescaped(ref));
    if (rest.substr(ref.size()) == "/log") return get_log(call, unescaped(ref));
  }
  fail(ErrorCode::not_found,
       "there is no route {} {}; check it, or run 'lamella shutdown' after an upgrade", method,
       target);
}

}  // namespace lamella::api

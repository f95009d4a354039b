#include "catalog/database.h"

#include <sqlite3.h>

#include "os/error.h"

namespace lamella::catalog {
namespace {

void check_result(sqlite3* database, int result) {
  if (result == SQLITE_OK || result == SQLITE_ROW || result == SQLITE_DONE) return;
  if (result == SQLITE_FULL) throw system_failure(ENOSPC, "cannot update the catalog");
  if (result == SQLITE_CORRUPT || result == SQLITE_NOTADB) {
    fail(ErrorCode::damaged, "the catalog is damaged ({}); restore catalog.db from a backup",
         sqlite3_errmsg(database));
  }
  fail(ErrorCode::failed, "cannot use the catalog: {}; check the root's file system",
       sqlite3_errmsg(database));
}

}  // namespace

void Rows::Reset::operator()(sqlite3_stmt* statement) const noexcept { sqlite3_reset(statement); }

bool Rows::next() {
  const int result = sqlite3_step(statement_.get());
  check_result(sqlite3_db_handle(statement_.get()), result);
  return result == SQLITE_ROW;
}

std::string Rows::text(int column) const {
  const auto* bytes = static_cast<const char*>(sqlite3_column_blob(statement_.get(), column));
  if (bytes == nullptr) return {};
  return {bytes, static_cast<std::size_t>(sqlite3_column_bytes(statement_.get(), column))};
}

std::int64_t Rows::number(int column) const {
  return sqlite3_column_int64(statement_.get(), column);
}

bool Rows::is_null(int column) const {
  return sqlite3_column_type(statement_.get(), column) == SQLITE_NULL;
}

void Rows::bind_number(int index, std::optional<std::int64_t> value) {
  sqlite3_stmt* statement = statement_.get();
  check_result(sqlite3_db_handle(statement), value ? sqlite3_bind_int64(statement, index, *value)
                                                   : sqlite3_bind_null(statement, index));
}

void Rows::bind(int index, std::string_view value) {
  sqlite3_stmt* statement = statement_.get();
  check_result(sqlite3_db_handle(statement),
               sqlite3_bind_text64(statement, index, value.empty() ? "" : value.data(),
                                   value.size(), SQLITE_TRANSIENT, SQLITE_UTF8));
}

void Rows::bind(int index, Blob value) {
  sqlite3_stmt* statement = statement_.get();
  check_result(sqlite3_db_handle(statement),
               sqlite3_bind_blob64(statement, index, value.bytes.empty() ? "" : value.bytes.data(),
                                   value.bytes.size(), SQLITE_TRANSIENT));
}

void Database::Close::operator()(sqlite3* database) const noexcept { sqlite3_close(database); }

void Database::Close::operator()(sqlite3_stmt* statement) const noexcept {
  sqlite3_finalize(statement);
}

Database::Database(const os::Path& path) {
  sqlite3* opened = nullptr;
  const int result =
      sqlite3_open_v2(path.c_str(), &opened, SQLITE_OPEN_READWRITE | SQLITE_OPEN_CREATE, nullptr);
  database_.reset(opened);
  check_result(opened, result);
  sqlite3_busy_timeout(opened, 5000);  // A backup or a person may be reading it.
  // SQLite falls back to reading if it fails to open a file for writing, and then stays so.
  if (sqlite3_db_readonly(opened, "main") != 0) {
    fail(ErrorCode::failed, "cannot write {}; check its owner and the root's file system",
         path.native());
  }
  run_script("BEGIN IMMEDIATE; ROLLBACK");  // The same goes for its log.
}

void Database::run_script(const std::string& sql) {
  check_result(database_.get(),
               sqlite3_exec(database_.get(), sql.c_str(), nullptr, nullptr, nullptr));
}

void Database::roll_back() noexcept {
  // Fails only where SQLite has rolled back by itself.
  sqlite3_exec(database_.get(), "ROLLBACK", nullptr, nullptr, nullptr);
}

sqlite3_stmt* Database::prepared(const std::string& sql) {
  auto& cached = statements_[sql];
  if (!cached) {
    sqlite3_stmt* statement = nullptr;
    check_result(database_.get(),
                 sqlite3_prepare_v2(database_.get(), sql.c_str(), -1, &statement, nullptr));
    cached.reset(statement);
  }
  return cached.get();
}

}  // namespace lamella::catalog

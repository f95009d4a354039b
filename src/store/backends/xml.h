#pragma once
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace lamella::store::backends {

// S3's documents use no attributes that matter.
struct XmlElement {
  // Of the first such child, or empty.
  std::string text_of(std::string_view child) const;

  std::string name;
  std::string text;
  std::vector<XmlElement> children;
};

// None unless it is whole, well formed and shallow.
std::optional<XmlElement> parse_xml(std::string_view document);

}  // namespace lamella::store::backends

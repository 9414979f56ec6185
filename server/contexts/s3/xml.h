#ifndef ATTND_SERVER_CONTEXTS_S3_XML_H_
#define ATTND_SERVER_CONTEXTS_S3_XML_H_

#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace attnd::contexts::s3 {

struct Xml {
  // The root of a reply. It and the elements named in `parents` have children, and others text.
  static std::optional<Xml> Parse(std::string_view document,
                                  std::initializer_list<std::string_view> parents = {});

  // The first child of that name, or an empty element.
  const Xml& operator[](std::string_view child) const;

  std::string name;
  std::string text;
  std::vector<Xml> children;
};

}  // namespace attnd::contexts::s3

#endif  // ATTND_SERVER_CONTEXTS_S3_XML_H_

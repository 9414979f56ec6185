#include "server/contexts/s3/xml.h"

#include <aws/common/xml_parser.h>

#include <algorithm>

#include "absl/base/no_destructor.h"

namespace attnd::contexts::s3 {
namespace {

struct XmlPlace {
  // The root is read into `element`, and others are added to it.
  bool is_root;
  Xml* element;
  std::initializer_list<std::string_view> parents;
};

int ReadElement(aws_xml_node* node, void* data) {
  const auto& place = *static_cast<const XmlPlace*>(data);
  Xml& element = place.is_root ? *place.element : place.element->children.emplace_back();
  const aws_byte_cursor name = aws_xml_node_get_name(node);
  element.name.assign(name.ptr, name.ptr + name.len);
  if (place.is_root || std::ranges::count(place.parents, element.name) > 0) {
    XmlPlace inner = {false, &element, place.parents};
    return aws_xml_node_traverse(node, ReadElement, &inner);
  }
  aws_byte_buf text;
  aws_byte_buf_init(&text, aws_default_allocator(), 128);
  const int result = aws_xml_node_as_body_unescaped(aws_default_allocator(), node, &text);
  if (result == AWS_OP_SUCCESS) element.text.assign(text.buffer, text.buffer + text.len);
  aws_byte_buf_clean_up(&text);
  return result;
}

}  // namespace

std::optional<Xml> Xml::Parse(std::string_view document,
                              std::initializer_list<std::string_view> parents) {
  Xml root;
  XmlPlace place = {true, &root, parents};
  const aws_xml_parser_options options = {
      .doc = aws_byte_cursor_from_array(document.data(), document.size()),
      .on_root_encountered = ReadElement,
      .user_data = &place};
  if (aws_xml_parse(aws_default_allocator(), &options) != 0 || root.name.empty()) {
    return std::nullopt;
  }
  return root;
}

const Xml& Xml::operator[](std::string_view child) const {
  static const absl::NoDestructor<Xml> none;
  const auto found = std::ranges::find(children, child, &Xml::name);
  return found == children.end() ? *none : *found;
}

}  // namespace attnd::contexts::s3

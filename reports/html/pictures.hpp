#pragma once

#include "fuzz/protocol/picture.hpp"
#include "reports/html/markup.hpp"

namespace attncheck {

// The heat maps of one case, and its expected mask beside the observed one, with their legends.
Html pictures_html(const std::vector<Picture>& pictures);

}  // namespace attncheck

#pragma once

#include "fuzz/campaign/coverage.hpp"
#include "reports/html/markup.hpp"

namespace attncheck {

// With `gaps`, also what the kernel declares and no judged case had.
Html coverage_html(const Coverage& coverage, bool gaps);

}  // namespace attncheck

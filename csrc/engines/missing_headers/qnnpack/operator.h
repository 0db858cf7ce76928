// torch ships qnnpack_func.h without this header that it includes. These are the few names needed.
#pragma once

#include <cstddef>
#include <cstdint>

enum pytorch_qnnp_status { pytorch_qnnp_status_success = 0, pytorch_qnnp_status_last = 7 };
using pytorch_qnnp_operator_t = struct pytorch_qnnp_operator*;
using pthreadpool_t = struct pthreadpool*;

extern "C" pytorch_qnnp_status pytorch_qnnp_initialize();

/* What the hooks need of each other, beside the driver's own calls. */
#pragma once

void virtual_after_fork(void);

"""bitsandbytes' `Linear8bitLt` with frozen weights."""

"""bitsandbytes' 4-bit layers: what their first call changes, what backward keeps, and how fast they dequantise."""

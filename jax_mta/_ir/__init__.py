"""What a kernel computes for one element, and the C++ that is written from that."""

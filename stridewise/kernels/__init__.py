"""The Triton kernels and their launch plans. Planning works without Triton; nothing else imports it."""

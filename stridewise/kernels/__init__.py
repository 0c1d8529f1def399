"""The Triton kernel, and what compiles and launches it. Nothing outside this folder imports Triton."""

"""From a call and its tensors' layouts to launches: spaces, tilings and the tuning table. It needs no Triton."""

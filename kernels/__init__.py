"""What all compiled code shares: the compiler's options, CPU instructions, hashing and Arrow buffers."""

__all__: list[str] = []

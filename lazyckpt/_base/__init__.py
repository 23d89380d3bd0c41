"""The basics for every layer: errors, limits, sizes, threads, progress bars and facts about the machine."""

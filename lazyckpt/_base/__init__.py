"""What every layer needs: errors, limits, sizes, threads, progress bars and facts about the machine."""

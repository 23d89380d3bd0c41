"""The index: plain records that say where each tensor is and how it is stored."""

"""Start-up checks. The plain code is the truth, and a faster path that disagrees with it is switched off."""

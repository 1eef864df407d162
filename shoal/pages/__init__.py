"""The templates of every HTML page: the A/B readout, the capacity forecast and the server's console."""

"""The prologues and epilogues that a site may run as root."""

"""Reaching nodes as OpenSSH would. `dialer` is the way in."""

import warnings

# With a recent `cryptography`, importing asyncssh warns about old ciphers that we never ask for.
warnings.filterwarnings("ignore", module=r"asyncssh(\.|$)")

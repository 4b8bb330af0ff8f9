"""What the server and the client share: messages, addresses, credentials and shared memory."""

import os

# The C library's resolver knows every name that the cluster does; gRPC's own knows only DNS and /etc/hosts.
os.environ.setdefault("GRPC_DNS_RESOLVER", "native")

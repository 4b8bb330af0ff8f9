"""One server as several processes, since Python's lock keeps each to two cores or so.

A supervisor holds the addresses, and hands each new connection to a worker. Each worker is a whole server. So no packet
passes through a process that all share, and the supervisor has next to nothing to do.
"""

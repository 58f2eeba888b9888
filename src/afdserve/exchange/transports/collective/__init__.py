"""Rows are sent and received over one two-rank process group for each lane and peer.

A receive is posted only after its header came over the control socket, so an idle rank waits on
no group and no group times out. The attention rank waits on the host, outside any graph, which
is what lets a lost peer end in an error instead of a hung device.
"""

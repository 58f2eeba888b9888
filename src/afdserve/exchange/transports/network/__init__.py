"""Rows are carried to a copy of the lane on the FFN rank: on the link's own socket, or by NIXL."""

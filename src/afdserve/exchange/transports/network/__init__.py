"""A relay process carries rows to a copy of the lane on the FFN rank."""

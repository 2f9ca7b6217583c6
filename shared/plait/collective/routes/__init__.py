"""The ways in which a group's collectives move their bytes. `choice` picks one as the group joins.

Every route reduces with the same `Reduction`, in rank order, so none changes a result's bits.
"""

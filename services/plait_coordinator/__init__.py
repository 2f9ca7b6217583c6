"""The coordinator: federation maps, partition keys and the job lifecycle, behind REST."""

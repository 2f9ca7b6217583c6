"""Under Compose, gives each site a token of its own, in the site's folder under /run/sites.

It runs at every start, and leaves alone a site that is enrolled and still has its token.
"""

import os
from pathlib import Path

import plait

# Docker passes the user's HTTP_PROXY into containers. The admin token must not go there.
os.environ["no_proxy"] = "*"

admin_token = Path("/run/admin/token").read_text().strip()
with plait.Client("http://coordinator:8470", admin_token, patience=300) as client:
    enrolled = {site.name for site in client.sites() if site.tokens}
    for folder in sorted(Path("/run/sites").iterdir()):
        kept = folder / "token"
        if folder.name in enrolled:
            if kept.exists():
                continue
            client.remove_site(folder.name)
        draft = folder / "draft"
        draft.write_text(client.add_site(folder.name).token)
        draft.replace(kept)
        print(f"enrolled the site {folder.name}")

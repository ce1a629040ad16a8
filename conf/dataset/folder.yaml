defaults:
  - /schema/FolderSettings@_here_

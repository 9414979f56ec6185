# For `buf breaking`, which ./run test deploy runs against release 0.1.0.
version: v2
breaking:
  use: [FILE]
  # That release had neither option.
  except: [FILE_SAME_GO_PACKAGE, FILE_SAME_JAVA_MULTIPLE_FILES]

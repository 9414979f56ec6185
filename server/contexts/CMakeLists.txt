find_package(aws-c-auth CONFIG REQUIRED)

add_library(attnd_contexts STATIC
  blob.cc catalog.cc claims.cc contexts.cc family_record.cc folder.cc hand_over.cc holds.cc keys.cc
  manifest.cc owner_index.cc parallel.cc prefix_tree.cc repeat.cc requests.cc
  snapshot_reader.cc snapshot_writer.cc stored_manifest.cc sweep.cc token_chain.cc
  s3/bucket.cc s3/check.cc s3/client.cc s3/credentials.cc s3/failure.cc s3/http.cc s3/lease.cc
  s3/roster.cc s3/settings.cc s3/store.cc s3/uploader.cc s3/xml.cc)
target_link_libraries(attnd_contexts
  PUBLIC attnd_store absl::flat_hash_map absl::flat_hash_set absl::node_hash_map
  PRIVATE absl::absl_check absl::absl_log absl::cleanup absl::random_random
          absl::synchronization AWS::aws-c-auth OpenSSL::Crypto)

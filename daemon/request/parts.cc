#include "daemon/request/parts.h"

#include "daemon/toolchain/toolchain.h"
#include "kernels/plan/assembly.h"

namespace kcd {

ModuleParts::ModuleParts(Job whole, const v1::Compiler& compiler, ModuleCache& modules)
    : whole_(std::move(whole)) {
  for (const v1::SourceFile& part : whole_.inputs->assembly().parts()) {
    Job job = whole_;
    job.inputs = std::make_shared<const v1::ModuleInputs>(InputsOfPart(*whole_.inputs, part));
    job.key = ModuleKey(*job.inputs, job.target, compiler);
    job.name = part.name().substr(0, part.name().rfind('.'));
    found_.push_back(job.no_cache ? nullptr : modules.Find(job.key, job.remote).module);
    if (!found_.back()) missing_.push_back(std::move(job));
  }
}

std::variant<Job, Delivery> ModuleParts::Join(std::span<const Delivery> compiled) const {
  std::vector<std::string> texts;
  auto next = compiled.begin();
  for (const Blob& found : found_) {
    const Blob* blob = &found;
    if (!found) {
      const Delivery& delivery = *next++;
      blob = std::get_if<Blob>(&delivery.outcome);
      if (blob == nullptr) return delivery;
    }
    v1::Module part;
    if (!part.ParseFromString(**blob)) {
      return Delivery{
          absl::InternalError("a compiled part does not parse; clear the daemon's cache")};
    }
    texts.push_back(std::move(*part.mutable_image()));
  }
  absl::StatusOr<std::string> ptx = JoinPtx(whole_.inputs->assembly().ptx(), texts);
  if (!ptx.ok()) return Delivery{ptx.status()};

  auto inputs = std::make_shared<v1::ModuleInputs>();
  inputs->mutable_source()->set_name(whole_.inputs->source().name());
  inputs->mutable_assembly()->set_ptx(*std::move(ptx));
  inputs->set_generated(true);
  Job job = whole_;
  job.inputs = std::move(inputs);
  return job;
}

}  // namespace kcd
